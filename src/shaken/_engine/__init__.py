"""Runs draws of noise over blocks of images into a job's reducer."""
