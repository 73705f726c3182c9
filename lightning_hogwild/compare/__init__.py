"""The command ``python -m lightning_hogwild.compare``: does Hogwild or DDP train this model sooner?"""
