"""What the commands need from vLLM. Serving imports none of it."""
