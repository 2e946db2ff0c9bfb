"""What the simulated server does as Anthropic's own API, apart from other servers' copies of its Messages route."""
