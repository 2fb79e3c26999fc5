"""Executes RDNA3 and RDNA4 code objects with no GPU. README.md in this folder says how."""
