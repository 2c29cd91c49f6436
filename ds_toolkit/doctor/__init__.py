"""Is the installation sound, and why is this job slow?"""
