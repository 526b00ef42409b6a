"""Moving experts between the ranks of a running job."""
