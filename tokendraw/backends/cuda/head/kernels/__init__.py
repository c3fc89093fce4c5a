"""In the order of a call: `intervals`, `survey`, `rescoring`, `exact`, `rescoring`, `dense`."""
