"""Makes every choice of a run before its first step: the data, the sizes, the hyperparameters and the memory."""
