"""What is believed of each server that batches continuously: its cache, its load, its speed and its calls."""
