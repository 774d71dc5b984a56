"""Many runs in a row, and where their times changed. docs/attribution.md explains the method.

stored_runs -> run_sample -> comparable_runs -> step_tables -> run_levels -> paced_rows -> turning_points
"""
