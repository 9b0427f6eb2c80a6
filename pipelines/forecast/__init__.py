"""`ratelaw simulate`: integrate a saved result beyond its data, or with other initial states, inputs and doses."""
