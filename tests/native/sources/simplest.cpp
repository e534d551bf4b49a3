// The plugin that people start from. It takes no metrics, learns nothing and saves nothing.
extern "C" {
void model_init(int, int, int, int, int, int, int, int) {}
float model_train_step(const int *, const int *, int, float) { return 1.5f; }
int model_generate(const int *, int, int *output, int, float, float) { return output[0] = 10, 1; }
void model_save(const char *) {}
void model_load(const char *) {}
}
