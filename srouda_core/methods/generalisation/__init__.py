"""Domain generalisation: training on several labelled domains, for ones never seen."""
