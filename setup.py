import shutil

from setuptools import setup

# setuptools would pack the modules of an earlier build into the wheel too, even those that have since been deleted.
shutil.rmtree("build/lib", ignore_errors=True)
setup()
