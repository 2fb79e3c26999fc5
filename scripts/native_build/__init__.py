"""Compiles csrc/ into the files of sageattn/_native. Start reading at `pipeline.build`.

Uses the standard library only, and never imports torch or looks for a GPU.
"""
