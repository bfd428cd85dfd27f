"""With this folder on PYTHONPATH, a process and all its workers import the sanitised extension in place of ours."""

import importlib.util
import os
import sys


class SanitizedFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "headrace.backends.cpu._native":
            return None
        return importlib.util.spec_from_file_location(name, os.environ["HEADRACE_SANITIZED"])


sys.meta_path.insert(0, SanitizedFinder)
