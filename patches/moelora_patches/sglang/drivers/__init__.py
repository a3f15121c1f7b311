"""What the commands need from SGLang. Serving imports none of it."""
