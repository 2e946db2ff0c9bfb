"""What a call costs the machine that the gateway runs on."""
