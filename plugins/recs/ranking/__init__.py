"""From fitted scorers to lists: candidates, the blender, rules and reasons."""
