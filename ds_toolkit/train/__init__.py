"""How a step, an evaluation and a save run. Engines know no concrete task."""
