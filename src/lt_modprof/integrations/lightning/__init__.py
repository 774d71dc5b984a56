"""What ties the recorder to Lightning's Trainer."""
