"""Planning: how one kernel computes a group, and what that is predicted to cost."""
