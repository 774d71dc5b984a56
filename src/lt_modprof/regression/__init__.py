"""What became slower: statistics, comparisons and alerts."""
