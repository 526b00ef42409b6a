"""All that knows PaddleFleet's and PaddleFormers' attribute names."""
