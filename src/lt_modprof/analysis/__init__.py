"""Pure functions from traces to profiles, and from profiles to comparisons."""
