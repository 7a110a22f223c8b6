"""From overrides to a checked, sized job."""
