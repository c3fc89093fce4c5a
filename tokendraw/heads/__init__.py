"""`tokendraw.create_head`: a model's last layer and a sampler in one."""
