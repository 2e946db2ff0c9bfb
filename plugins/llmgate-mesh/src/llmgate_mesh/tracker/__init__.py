"""The server that knows which nodes are alive, and puts them together into routes."""
