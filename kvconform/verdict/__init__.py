"""From the results of cases to a verdict and a report."""
