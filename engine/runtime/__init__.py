"""Running a loaded model: its cache, its compiled steps, and the check that they are right."""
