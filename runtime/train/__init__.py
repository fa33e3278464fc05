"""The loop of `dscc train`, with its reports and its folder."""
