import os

import torch

os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
