"""The bridge to transformers' `Trainer`. It keeps its loop and its objective, and its model's calls run on dscc."""
