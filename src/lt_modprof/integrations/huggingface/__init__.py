"""What ties the recorder to the Trainer of Hugging Face's transformers."""
