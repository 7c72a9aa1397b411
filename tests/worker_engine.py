"""An engine for `DevicePool` that worker processes can import, and that needs no PyTorch."""

import os
import signal
import time
from pathlib import Path

from afrislm.errors import UserError
from afrislm.languages import language
from afrislm.progress import report_progress


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Engine:
    def __init__(self, device, fail=False):
        if fail:
            raise UserError(f"No model fits on {device}.")
        self.device = device

    def get_language_names(self, codes):
        return [language(code).name for code in codes]

    def describe_process(self, inputs):
        print("noise on stdout", flush=True)
        return [(os.getpid(), self.device, os.environ.get("CUDA_VISIBLE_DEVICES"))] * len(inputs)

    def compute_squares(self, numbers):
        for count in range(len(numbers)):
            report_progress("squaring", count, len(numbers))
            report_progress("another phase", 1, 1)
        return [number**2 for number in numbers]

    def execute_commands(self, commands):
        for command in commands:
            match command:
                case "user error":
                    raise UserError("Bad input.")
                case "bug":
                    raise KeyError("missing")
                case "unpicklable":
                    raise UnpicklableError(1, 2)
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "exit":
                    os._exit(3)
                case "sleep":
                    time.sleep(600)
                case Path():
                    (command / str(os.getpid())).touch()
                    time.sleep(600)
        return commands
