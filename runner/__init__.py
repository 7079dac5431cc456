"""What only runs the study: folders, options, devices and the terminal. It decides nothing."""
