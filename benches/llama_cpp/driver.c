// Runs a model in llama.cpp: `driver MODEL THREADS`. It reads `CASE NUMBER` lines, and answers each with a number.
//
//   prompt N   starts again with the N tokens from FIRST_TOKEN on
//   token T    goes on with token T
//   logit T    gives the last step's logit of token T
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_TOKEN = 100, CONTEXT = 1024 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model_params on_the_cpu = llama_model_default_params();
    on_the_cpu.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(arguments[1], on_the_cpu);
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = CONTEXT;
    settings.n_threads = settings.n_threads_batch = atoi(arguments[2]);
    struct llama_context *context = model ? llama_init_from_model(model, settings) : NULL;
    if (!context) return 1;

    char name[16];
    for (llama_token number, tokens[CONTEXT]; scanf("%15s %d", name, &number) == 2; fflush(stdout)) {
        if (strcmp(name, "logit") == 0) {
            printf("%.9g\n", llama_get_logits_ith(context, -1)[number]);
        } else if (strcmp(name, "token") == 0) {
            printf("%d\n", llama_decode(context, llama_batch_get_one(&number, 1)));
        } else if (strcmp(name, "prompt") == 0 && number <= CONTEXT) {
            for (int at = 0; at < number; ++at) tokens[at] = FIRST_TOKEN + at;
            llama_memory_clear(llama_get_memory(context), false);
            printf("%d\n", llama_decode(context, llama_batch_get_one(tokens, number)));
        } else {
            return 2;
        }
    }
}
