"""Pure functions that choose the path of a call. They read no tensor and no setting."""
