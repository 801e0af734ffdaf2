"""Networks that are PyTorch modules. Outside `engines/`, only this folder imports PyTorch."""
