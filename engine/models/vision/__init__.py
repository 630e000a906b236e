"""Vision towers: their specs, their weights, and how a picture is cut up for them."""
