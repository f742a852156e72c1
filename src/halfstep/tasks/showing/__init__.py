"""How the tasks' metrics and examples are shown. It is all that `observe` knows of any one task."""
