"""The server that holds some of a model's layers. Only this package imports PyTorch."""
