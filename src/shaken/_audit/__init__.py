"""Where is a model fragile, is it worse than the last, and which labels are wrong?"""
