"""What happens during a call: choosing the target and the variant of each region, running it, and counting."""
