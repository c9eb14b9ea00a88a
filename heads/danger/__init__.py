"""The danger head: how close a dashcam clip is to an accident. head.py joins its parts."""
