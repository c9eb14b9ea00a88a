"""`promote`, `rollback` and `models`: which version is the champion."""
