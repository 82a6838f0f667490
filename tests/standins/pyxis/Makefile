spank_pyxis.so: plugin.c
	$(CC) -shared -fPIC -o $@ $<
