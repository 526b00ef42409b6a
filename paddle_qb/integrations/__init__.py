"""All the code that knows PaddleFleet's and PaddleFormers' attribute names."""
