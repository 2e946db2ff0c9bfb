"""The HTTP side: turns an ASGI request into a call, and its reply into ASGI messages."""
