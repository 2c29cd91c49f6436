"""The start-up checks, which run made-up rows through the model before training.

They find out which optimisations, such as packing, leave the model's results unchanged.
"""
