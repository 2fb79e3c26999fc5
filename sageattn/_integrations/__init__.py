"""Serving other programs: `enable`, its schedule and report, the patch, and the small wheels."""
