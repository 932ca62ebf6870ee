"""Which classes are in a picture, and where?"""
