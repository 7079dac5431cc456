"""Dev rows -> gates, lesions, controls and the probe."""
