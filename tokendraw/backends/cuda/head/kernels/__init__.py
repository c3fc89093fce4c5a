"""In the order of a call: `intervals`, `survey`, `rescoring` twice, and `dense`."""
