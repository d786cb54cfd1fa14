"""`vramp.load_into` on the CPU. Most tests compare it with torch's own way of loading."""
