"""Reading and writing CPython bytecode. Nothing outside this folder knows an opcode."""
