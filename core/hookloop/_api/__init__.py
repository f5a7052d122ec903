"""What recipes and plugins see: Recipe, Mean, Run, Step, Event and the hook specifications."""
